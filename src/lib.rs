//! A node-local L4/L7 load balancer for the Kubernetes API.
