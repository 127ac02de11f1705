"""What standing nodes, the standing coordinator and analysts share.

That is the consortium's pinned cards, signed proposals and decisions, the calls between the
parties, a store of proposals, and the processes in which studies are checked and run. Nothing here
imports torch.
"""
