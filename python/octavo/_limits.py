"""Those limits of the core that Python must apply before it allocates."""

MAX_TOKENS = 2**24
MAX_SEQS = 2**20
MAX_KV_LEN = 2**30
MAX_BLOCKS = MAX_STATE_SLOTS = 2**31 - 1
MAX_HEADS = MAX_STATE_DIM = MAX_THREADS = 1024
MAX_MLA_DIM = 2048
