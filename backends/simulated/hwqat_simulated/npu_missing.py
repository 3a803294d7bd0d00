"""The aten operators that have a kernel on CUDA and none on Ascend, by op-plugin's list at 517f2e7d.

torch_npu would copy their arguments to the host and back, with a warning. That is so slow that the simulation
raises. Those for sparse, nested and torch's quantized tensors, and for 3-D pooling, are left out.
"""

MISSING = (
    *("_int_mm", "_weight_int4pack_mm", "_weight_int8pack_mm", "fake_quantize_per_tensor_affine_cachemask"),
    *("_fake_quantize_learnable_*", "_fused_adam", "_fused_adagrad", "huber_loss*"),
    *("copysign", "fmax", "fmin", "frexp", "heaviside", "hypot", "lcm", "nextafter"),
    *("digamma", "i0", "igamma*", "lgamma", "mvlgamma", "polygamma", "special_*"),
    *("_logcumsumexp", "index_reduce", "mode", "nonzero_static", "segment_reduce"),
    *("tril_indices", "triu_indices"),
    *("binomial", "cauchy", "geometric", "log_normal", "poisson", "_sample_dirichlet", "_standard_gamma*"),
    *("cholesky", "cholesky_inverse", "_cholesky_solve_helper", "linalg_cholesky_ex", "linalg_inv_ex"),
    *("_linalg_det", "_linalg_slogdet", "_linalg_solve_ex", "*linalg_eig*", "linalg_lstsq", "linalg_lu*"),
    *("linalg_ldl_*", "linalg_householder_product", "linalg_matrix_exp", "geqrf", "ormqr", "lu_unpack"),
)
