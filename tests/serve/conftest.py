from tests.alerts.fixtures import *  # noqa: F403
from tests.serve.fixtures import *  # noqa: F403
