"""A node's lifecycle: which state it is in, what proves that, and the write that moves it on. No I/O.

docs/architecture.md draws the states, which are the types in `model.node_state`. Each is stored on the Node
before the step that it announces, so a controller that crashes leaves the next one enough to finish or undo
the work. Each write is one function in `transitions`, so the state, the cordon and the marks change together.

A Node's Ready condition lags its machine by most of a minute, so it proves little by itself, and a graceful
shutdown begins with NotReady. `evidence` says what does prove that a machine is off, or back. A suspend goes
through the same states. Its boot ID does not change, and its Node may be Ready throughout, so it is the
agent's count of resumes that proves it back.

Only a wake of ours proves that waking works, so a machine that was started by hand keeps its failed wakes.
"""
