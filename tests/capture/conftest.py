from tests.client.conftest import limited, logdir, no_cuda, timer  # noqa: F401
