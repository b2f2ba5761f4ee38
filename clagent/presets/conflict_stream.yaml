# A longer stream of the same kind, whose conflict and recurrence can be set.
defaults: [conflict]
tasks: null
generated_stream: {length: 6, conflict: 0.5, recurrence: 0.2}
trainer: {val_tasks: current}
