"""The aten operators that have a kernel on the CPU and none on MPS, by torch 2.13's `native_functions.yaml`.

Those for sparse, nested and torch's quantized tensors, for images, and for the CPU alone are left out.
"""

MISSING = (
    *("_int_mm", "_scaled_mm", "_scaled_mm_v2", "_addmm_activation", "_fused_adagrad"),
    *("fake_quantize_per_*_affine_cachemask", "_fake_quantize_*", "_masked_softmax*", "embedding_renorm"),
    *("frexp", "heaviside", "logspace", "mode", "put", "take", "segment_reduce", "_aminmax", "_pdist_*"),
    *("binomial", "poisson", "rrelu_with_noise", "special_log_ndtr", "special_ndtri"),
    *("_linalg_eigh", "_linalg_eigvals", "linalg_eig", "_linalg_svd", "linalg_lstsq", "linalg_lu_solve"),
    *("linalg_ldl_*", "linalg_matrix_exp", "geqrf", "ormqr"),
)
