"""The stand-in for Horovod's TensorFlow and Keras interfaces. `interface` has the public names."""
