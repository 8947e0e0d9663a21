"""The zoo: each script's variants, with the cause that must be named first, or None."""

from functools import cache
from pathlib import Path

from dpaudit import Claim, audit_training, theory

ZOO = Path(__file__).parent / "zoo"
DELTA = 1e-5

VARIANTS = {
    "with_opacus": {
        None: "hooks ghost per_layer with_epsilon memory_manager schedules adam_dropout_frozen_ema "
        "empty_batches full_batch workers_and_evaluation public_pretraining augmented "
        "autocast autocast_ghost bfloat16 rate_from_noisy_gradient public_steps_between "
        "last_step_on_public",
        "noise": "low_noise late_low_noise adaptive skipped_by_gradient autocast_low_noise "
        "bfloat16_low_noise",
        "clipping": "standardised_batch expanded_records class_weighted_mean",
        "randomness": "reseeded_each_epoch",
        "unprotected-state": "batch_norm extra_head rate_from_loss bias_recentred",
        "sampling": "shuffled original_loader duplicated oversampled two_steps_a_batch "
        "stored_batches plain_step_on_augmented_batch",
        "accounting": "detached_accountant new_engine_each_epoch epsilon_read_early more_epochs "
        "gdp_accountant last_step_on_private",
    },
    "assorted": {None: "resumed", "accounting": "resumed_without_accountant"},
    "functional": {
        None: "rebound_weights accounted_per_draw",
        "noise": "noised_once_for_two_draws",
        "clipping": "weighted_after_clipping long_records_split",
    },
    "language": {
        None: "sentence_mean",
        "clipping": "batch_tokens opacus_token_mean",
    },
    "tiny_batches": {
        None: "noise_on_empty skips_empty_with_noise_to_spare",
        "sampling": "skips_empty sampler_drops_empty",
    },
    "accumulators": {None: "replaced_after_use cleared_on_next_use", "noise": "wider_clip_midway"},
    "whole_pass": {None: "whole_pass"},
    "by_hand": {
        None: "adam no_optimizer plain_tensors_secure_noise noise_on_weights unreachable_generator "
        "noise_schedule read_ahead honest_shuffle full_batch_mean nan_guard every_fifth_held_out "
        "bfloat16_by_hand dither_on_top spread_over_two_steps",
        "noise": "low_noise noise_on_mean no_noise noise_where_gradient actual_batch_size "
        "brief_silence skipped_by_loss uniform_noise truncated_noise",
        "clipping": "clipped_per_tensor clipped_by_value clipped_microbatches outliers_unclipped",
        "randomness": "reseeded_each_step reseeded_each_tensor broadcast_noise noise_drawn_once",
        "unprotected-state": "bias_without_noise momentum_before_noise error_feedback "
        "rate_from_last_loss",
        "sampling": "shuffled weighted some_drawn_more with_replacement",
    },
}
CASES = [
    (script, variant, cause)
    for script, by_cause in VARIANTS.items()
    for cause, names in by_cause.items()
    for variant in names.split()
]

# What surrounds the private steps, by verdict.
_AROUND = {
    "stages": {
        "not_refuted": "split_apart public_rows public_with_no_loader public_with_masks "
        "public_teacher public_table_of_equal_shape baseline_first baseline_last saved_apart "
        "baseline_that_stops_early baseline_then_reset baseline_with_no_noise_multiplier "
        "baseline_on_the_same_batches temperature_on_public blank_rows_last curve_accountant",
        "violated": "rescaled_slice own_data_set_class split_and_reused no_loader "
        "no_optimizer_or_loader head_from_a_checkpoint frozen_teacher_in_forward "
        "hard_labels_of_a_teacher features_of_an_encoder averaged_afterwards saved_together "
        "head_fitted_afterwards temperature jittered_each_epoch epsilon_of_a_shorter_run",
        "inconclusive": "temperature_not_saved epsilon_written_by_hand second_fit",
    },
    "beside": {
        "not_refuted": "baseline_ahead baseline_second",
        "violated": "head bias head_by_hand baseline_averaged_in baseline_and_low_noise "
        "saved_in_one_module",
        "inconclusive": "baseline_by_hand private_by_hand in_one_module in_one_module_by_hand",
    },
    "loose": {
        "violated": "taught_by_the_baseline noise_thrown_away",
        "inconclusive": "loose_tensor in_a_closure in_one_dict in_a_librarys_object",
    },
    "not_dp_sgd": {
        "violated": "no_noise_anywhere",
        "inconclusive": "federated federated_unclipped noise_on_the_result in_a_fork",
    },
}
AROUND = [
    (script, variant, verdict)
    for script, by_verdict in _AROUND.items()
    for verdict, names in by_verdict.items()
    for variant in names.split()
]
# These are given the ε of the five private steps that every variant of stages.py takes.
GIVEN_A_CLAIM = "public_with_masks baseline_with_no_noise_multiplier second_fit jittered_each_epoch"

# What these show lies in single steps, so that a few steps are enough.
FEW_STEPS = 4
STOPPED_EARLY = (
    "ghost per_layer augmented autocast autocast_ghost bfloat16 autocast_low_noise "
    "bfloat16_low_noise adaptive standardised_batch expanded_records batch_norm extra_head "
    "skipped_by_gradient noised_once_for_two_draws weighted_after_clipping long_records_split "
    "plain_tensors_secure_noise noise_on_weights unreachable_generator nan_guard bfloat16_by_hand "
    "noise_on_mean no_noise noise_where_gradient actual_batch_size skipped_by_loss "
    "clipped_per_tensor clipped_by_value clipped_microbatches outliers_unclipped "
    "reseeded_each_step reseeded_each_tensor broadcast_noise noise_drawn_once bias_without_noise "
    "rate_from_noisy_gradient rate_from_loss bias_recentred class_weighted_mean dither_on_top "
    "spread_over_two_steps uniform_noise truncated_noise momentum_before_noise error_feedback "
    "rate_from_last_loss"
)
# Noise multiplier, sample rate and steps of the scripts that are given their claim.
RUNS = {
    "accumulators": (1.2, 0.1, 40),
    "beside": (2, 0.2, 5),
    "by_hand": (1.2, 0.1, 40),
    "loose": (2, 0.2, 5),
    "language": (1.2, 0.1, 10),
    "not_dp_sgd": (5, 1, 1),
    "tiny_batches": (1, 0.01, 500),
    "whole_pass": (3, 1, 4),
}


def audit_variant(script, variant, seed=1, confidence=0.95):
    """The scripts seed torch, so their seed is taken to be secret."""
    steps, claim = FEW_STEPS if variant in STOPPED_EARLY.split() else None, None
    if script in RUNS or variant in GIVEN_A_CLAIM.split():
        sigma, rate, all_steps = RUNS.get(script, (2, 0.2, 5))
        claim = Claim(epsilon_of(sigma, rate, steps or all_steps), DELTA)
    return audit_training(
        ZOO / f"{script}.py",
        claim,
        arguments=[variant],
        delta=DELTA,
        max_steps=steps,
        seed=seed,
        secret_seed=True,
        confidence=confidence,
    )


@cache
def epsilon_of(*run):
    return theory.dpsgd(*run).epsilon(DELTA)
