from tests.alerts.fixtures import *  # noqa: F403
