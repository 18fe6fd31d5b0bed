# The paper's model and schedule (section 4.2 and appendix A.5).
model:
  class_path: lightning_mil.tasks.PaperRLMIL
  init_args:
    pretrain_epochs: 200
    epochs: 800
    monitor: loss
