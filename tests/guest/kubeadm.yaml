apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.11}
nodeRegistration: {name: node, criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: VERSION
imageRepository: localhost
# RSA keys are slow under emulation.
encryptionAlgorithm: ECDSA-P256
etcd:
  external: {endpoints: ["http://127.0.0.1:2379"]}
# The lease is long, since starting a container can stall the whole guest.
scheduler:
  extraArgs:
    - {name: leader-elect-lease-duration, value: 40s}
    - {name: leader-elect-renew-deadline, value: 30s}
  extraVolumes:
    - {name: program, hostPath: /usr/bin/kube-scheduler, mountPath: /usr/bin/kube-scheduler}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
makeIPTablesUtilChains: false
rotateCertificates: false
# `check` reads the pods' status here.
readOnlyPort: 10255
