"""The nn.Module layers that models are made of. Each holds one rank's share of its weights."""
