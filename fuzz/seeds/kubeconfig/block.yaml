clusters:
- cluster:
    server: https://a:6443  # ours
  name: k
contexts:
- context: {cluster: k}
  name: c
current-context: c
