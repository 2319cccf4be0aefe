"""The endpoint picker: a front end for gateways that speak Envoy's ext_proc. It needs grpcio."""
