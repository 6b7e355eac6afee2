"""From the graph of a model to fused stages and a memory plan."""
