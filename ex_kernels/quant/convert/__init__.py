"""Between our layout and those of checkpoints. Converters move bits, and round nothing.

Each reader takes the tensors of one matrix, or of E matrices stacked along a first dimension, and gives a weight
`[E, N, K]` on their device. On the meta device it checks all but the values.
"""
