"""The records that every layer shares: Kubernetes objects, our stored state, plans and verdicts. No I/O."""

from cba_controller.model.actions import *
from cba_controller.model.constraints import *
from cba_controller.model.errors import *
from cba_controller.model.events import *
from cba_controller.model.marks import *
from cba_controller.model.node_state import *
from cba_controller.model.patch import *
from cba_controller.model.plan import *
from cba_controller.model.records import *
from cba_controller.model.snapshot import *
from cba_controller.model.state import *
from cba_controller.model.triggers import *
from cba_controller.model.verdicts import *
