"""Load a checkpoint safely, map its tensors to a cfg's layers, and audit that mapping.

Files: `unpickle`, `load` and `settings` read a checkpoint. `template` and `write` write one.
Mapping: `units` groups the tensors, and `mapping`, `mapping_file` and `shape_check` place them.
Measuring: `statistics` runs the network, and `misfit` compares each layer with its batch norm.
Evidence: `audit` and `wiring_search` judge the wiring, `twins` the order, the `rival` modules the
activations and pools, `damping` the epsilon, and `training_input` the input's scaling.
"""
