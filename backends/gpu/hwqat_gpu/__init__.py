"""The kernels that the cuda and xpu backends share."""
