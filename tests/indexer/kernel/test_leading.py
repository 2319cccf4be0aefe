from indexer.kernel import BlockTable, Radix, pack_hashes


def test_a_table_counts_only_the_leading_keys_that_it_holds_itself():
    radix = Radix()
    gpu, cpu = BlockTable(radix, 0, 0b1111), BlockTable(radix, 0, 0b0110)
    keys = pack_hashes(range(1, 1001))
    gpu.add(keys, keys)
    assert (gpu.leading(keys), cpu.leading(keys), gpu.leading(b"")) == (1000, 0, 0)
    cpu.add(keys, keys)
    cpu.remove(pack_hashes([701]))
    assert cpu.leading(keys) == 700
    assert gpu.leading(keys + pack_hashes([5000, 1])) == 1000
    cpu.close()
    assert cpu.leading(keys) == BlockTable().leading(keys) == 0
