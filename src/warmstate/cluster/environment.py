"""Settings that Ray reads when it is imported."""

import os


def prepare_environment(local: bool) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if local:
        # Despite its name, this is how Ray is told to stay on loopback on any system.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
