# Reads a tokenizer's ids through DLPack: a list of them costs as much as the tokenizing.

cdef struct DLTensor:
    void *data
    int32_t device_type
    int32_t device_id
    int32_t dimensions
    uint8_t type_code
    uint8_t type_bits
    uint16_t type_lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

cdef enum:
    DL_CPU = 1
    DL_SIGNED_INTEGER = 0


def tokens_from_dlpack(exporter):
    capsule = exporter.__dlpack__()  # left unconsumed, so it frees the tensor itself
    cdef DLTensor *tensor = <DLTensor *>PyCapsule_GetPointer(capsule, "dltensor")
    if (
        tensor.device_type != DL_CPU
        or tensor.dimensions != 1
        or (tensor.type_code, tensor.type_bits, tensor.type_lanes) != (DL_SIGNED_INTEGER, 64, 1)
        or (tensor.strides != NULL and tensor.shape[0] > 1 and tensor.strides[0] != 1)
    ):
        raise ValueError("token ids must be one contiguous row of int64 in main memory")
    cdef bytes tokens = new_bytes(4 * tensor.shape[0])
    cdef Cursor source = <Cursor>tensor.data + tensor.byte_offset
    cdef uint8_t *out = data_of(tokens)
    cdef int64_t at
    for at in range(tensor.shape[0]):
        store32(out + 4 * at, load32(source + 8 * at))
    return tokens
