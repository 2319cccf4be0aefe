# An Envoy on port 8081 that asks `kvrouter serve --picker-port 9002` where each request goes.
# Run: envoy -c docs/envoy.yaml --disable-hot-restart
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: 8081}}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: gateway
                # The default would give 504 to a request that is held or silent for 5 minutes.
                stream_idle_timeout: 0s
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      routes:
                        # The default timeout would end a reply after 15 seconds.
                        - {match: {prefix: /}, route: {cluster: pool, timeout: 0s}}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: {envoy_grpc: {cluster_name: picker}}
                      # Without a picker, the cluster below would obey the client's own header.
                      failure_mode_allow: false
                      processing_mode:
                        request_body_mode: FULL_DUPLEX_STREAMED
                        response_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_trailer_mode: SEND
                      metadata_options:
                        receiving_namespaces: {untyped: [envoy.lb]}
                        forwarding_namespaces: {untyped: [envoy.lb, envoy.lb.subset_hint]}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: pool
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config:
        use_http_header: true
        http_header_name: x-gateway-destination-endpoint
      # The defaults would fail every request beyond 1,024 open ones.
      circuit_breakers:
        thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}]
    - name: picker
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}
      circuit_breakers:
        thresholds: [{max_pending_requests: 100000, max_requests: 100000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      # The picker's certificate is self-signed by default, so it is not verified here.
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context: {alpn_protocols: [h2]}
