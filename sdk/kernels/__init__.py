"""The front end of the C and CUDA kernels. Each module validates its arguments, then dispatches by device."""
