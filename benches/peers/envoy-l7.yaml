# For measuring only: every client becomes an administrator.
static_resources:
  listeners:
    - address: { socket_address: { address: "@LISTEN_IP@", port_value: @LISTEN_PORT@ } }
      filter_chains:
        - transport_socket:
            name: tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              common_tls_context:
                alpn_protocols: [h2]
                validation_context: { trusted_ca: { filename: "@PKI@/ca.crt" } }
                tls_certificates:
                  - certificate_chain: { filename: "@PKI@/apiserver.crt" }
                    private_key: { filename: "@PKI@/apiserver.key" }
          filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: api
                generate_request_id: false
                stream_idle_timeout: 0s
                http_filters:
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      dynamic_stats: false
                route_config:
                  virtual_hosts:
                    - name: api
                      domains: ["*"]
                      request_headers_to_add: &identity
                        - header: { key: x-remote-user, value: bench }
                        - header: { key: x-remote-group, value: "system:masters" }
                      routes:
                        # Reads are retried after anything; writes only when they surely did not run.
                        - match:
                            prefix: /
                            headers: [{ name: ":method", string_match: { exact: GET } }]
                          route:
                            cluster: api
                            timeout: 0s
                            retry_policy: { retry_on: "5xx,reset", num_retries: 3, per_try_timeout: 1s }
                        - match: { prefix: / }
                          route:
                            cluster: api
                            timeout: 0s
                            retry_policy:
                              retry_on: reset-before-request,connect-failure,refused-stream
                              num_retries: 3
  clusters:
    - name: api
      connect_timeout: 0.25s
      circuit_breakers:
        thresholds: [{ max_requests: 100000, max_pending_requests: 100000, max_retries: 100000 }]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: { max_concurrent_streams: 100 } }
      transport_socket:
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context:
            alpn_protocols: [h2]
            tls_params: { tls_maximum_protocol_version: TLSv1_3 }
            tls_certificates:
              - certificate_chain: { filename: "@PKI@/front-proxy-client.crt" }
                private_key: { filename: "@PKI@/front-proxy-client.key" }
      # Out within about a second, and its connections go with it.
      close_connections_on_host_health_failure: true
      health_checks:
        - interval: 0.1s
          no_traffic_interval: 0.1s
          timeout: 0.5s
          unhealthy_threshold: 2
          healthy_threshold: 5
          http_health_check: { path: /readyz, codec_client_type: HTTP2, request_headers_to_add: *identity }
      load_assignment:
        cluster_name: api
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: "@BACKEND0_IP@", port_value: @BACKEND0_PORT@ } } }
              - endpoint: { address: { socket_address: { address: "@BACKEND1_IP@", port_value: @BACKEND1_PORT@ } } }
              - endpoint: { address: { socket_address: { address: "@BACKEND2_IP@", port_value: @BACKEND2_PORT@ } } }
