"""The all-to-all between the ranks of a mixture of experts."""
