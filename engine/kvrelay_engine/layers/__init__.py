"""What layers are made of. Each holds its rank's share of the weights, and adds to the residual."""
