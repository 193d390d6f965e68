# The recurrent layers.
