"""transformers.Trainer in a swarm. TRL's trainers are subclasses of it, and take the same line."""

import tempfile

from digits import Classifier, dataset, report
from transformers import Trainer, TrainingArguments

from distro_swarm import join_swarm

model = Classifier()
arguments = TrainingArguments(
    tempfile.mkdtemp(),
    max_steps=120,
    per_device_train_batch_size=128,
    learning_rate=0.005,
    warmup_steps=10,
    weight_decay=0.1,
    save_strategy="no",
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
trainer = Trainer(model, arguments, train_dataset=dataset(20_000, seed=1))
join_swarm(trainer, compression=30, min_peers=2)
trainer.train()
report(model)
