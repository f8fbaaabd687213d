"""What training and inference share: the method, devices, hosts, the forward pass and checkpoints."""
