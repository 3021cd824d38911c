"""The generator in an entry point that knows nothing else of this project's training code."""

import asyncio

from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.dataset import PromptDataset
from skyrl.train.trainer import RayPPOTrainer

from skyrl_verifiers import RolloutOptions, VerifiersGenerator
from skyrl_verifiers.backends.local.backend import load_engine, load_policy
from skyrl_verifiers.backends.local.dispatch import LocalDispatch
from skyrl_verifiers.config.local import FIXED
from skyrl_verifiers.config.schema import LocalConfig


class Tracker(list):
    def log(self, data, step, commit):
        self.append(data)

    def update_summary(self, summary):
        pass

    def finish(self):
        pass


def test_skyrls_stock_trainer_config_and_dataset_train_with_it(skyvf, scenarios, tiny_model, tokenizer, tmp_path):
    assert (
        skyvf("prepare", "scenarios", "--output-dir", tmp_path, "--env-args", '{"fault": "sometimes"}').returncode == 0
    )
    settings = {
        "trainer.policy.model.path": tiny_model,
        "trainer.train_batch_size": 5,
        "trainer.policy_mini_batch_size": 5,
        "trainer.ckpt_interval": -1,
        "trainer.resume_mode": "none",
        "trainer.export_path": str(tmp_path),
        "generator.sampling_params.max_generate_length": 4,
    }
    cfg = SkyRLTrainConfig.from_cli_overrides(FIXED | settings)
    cfg.local, cfg.rollout = LocalConfig(), RolloutOptions()
    policy, tracker = load_policy(cfg), Tracker()
    engine = load_engine(cfg, tokenizer, policy)
    generator = VerifiersGenerator(cfg.generator, engine, tokenizer, tiny_model)
    train, validation = (
        PromptDataset(f"{tmp_path}/{name}.parquet", tokenizer, 512, 0) for name in ("train", "validation")
    )
    trainer = RayPPOTrainer(cfg, tracker, tokenizer, train, engine, generator, eval_dataset=validation)
    trainer.dispatch = LocalDispatch(cfg.trainer, policy, engine, trainer.total_training_steps)
    trainer.ref_model = True
    asyncio.run(trainer.train())
    assert len(tracker) == 3
    assert all(step["rollout/num_failed"] > 0 and step["policy/grad_norm"] > 0 for step in tracker[1:])
    assert (tmp_path / "dumped_evals/global_step_2_evals/verifiers_scenarios.jsonl").exists()
