"""The tests of the API, through two replicas."""

from tests.api.test_chat import *  # noqa: F403
from tests.api.test_completions import *  # noqa: F403
from tests.api.test_connections import *  # noqa: F403
from tests.api.test_fields import *  # noqa: F403
from tests.api.test_json import test_vllms_constraints_hold_on_every_route  # noqa: F401
from tests.api.test_responses import *  # noqa: F403
from tests.clients.test_client import *  # noqa: F403
from tests.sessions.test_sessions import *  # noqa: F403

# Without a session, requests are spread at random.
del test_a_client_that_resends_its_history_hits_the_cache  # noqa: F821
del test_a_resent_history_and_a_session_read_the_same_tokens  # noqa: F821
