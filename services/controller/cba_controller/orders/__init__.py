"""What `cba` does, with no printing: it reads the cluster, gives orders and follows them."""
