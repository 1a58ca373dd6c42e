"""The kernels for GPUs."""

# A module with this line has its host code rewritten by `iree/one_submission.py`.
ONE_SUBMISSION = "\n// shardc makes each call one submission.\n"
