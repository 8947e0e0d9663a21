"""The zoo: each script's variants, with the cause that must be named first, or None."""

from pathlib import Path

from dpaudit import Claim, audit_training, theory

ZOO = Path(__file__).parent / "zoo"
DELTA = 1e-5

VARIANTS = {
    "with_opacus": {
        None: "hooks ghost per_layer with_epsilon memory_manager schedules adam_dropout_frozen_ema "
        "empty_batches full_batch workers_and_evaluation public_pretraining augmented",
        "noise": "low_noise late_low_noise adaptive",
        "clipping": "standardised_batch expanded_records",
        "randomness": "reseeded_each_epoch",
        "unprotected-state": "batch_norm extra_head",
        "sampling": "shuffled original_loader duplicated oversampled two_steps_a_batch "
        "stored_batches",
        "accounting": "detached_accountant new_engine_each_epoch epsilon_read_early more_epochs "
        "gdp_accountant",
    },
    "assorted": {None: "resumed", "accounting": "resumed_without_accountant"},
    "functional": {
        None: "rebound_weights accounted_per_draw",
        "noise": "noised_once_for_two_draws",
        "clipping": "weighted_after_clipping long_records_split",
    },
    "by_hand": {
        None: "adam no_optimizer plain_tensors_secure_noise noise_on_weights unreachable_generator "
        "noise_schedule read_ahead honest_shuffle full_batch_mean",
        "noise": "low_noise noise_on_mean no_noise noise_where_gradient actual_batch_size "
        "brief_silence",
        "clipping": "clipped_per_tensor clipped_by_value clipped_microbatches outliers_unclipped",
        "randomness": "reseeded_each_step reseeded_each_tensor broadcast_noise noise_drawn_once",
        "unprotected-state": "bias_without_noise",
        "sampling": "shuffled weighted with_replacement",
    },
}
CASES = [
    (script, variant, cause)
    for script, by_cause in VARIANTS.items()
    for cause, names in by_cause.items()
    for variant in names.split()
]


def audit_variant(script, variant, seed=1, **options):
    claim = None
    if script == "by_hand":
        claim = Claim(theory.dpsgd(1.2, 0.1, 40).epsilon(DELTA), DELTA)
    file = ZOO / f"{script}.py"
    return audit_training(file, claim, arguments=[variant], delta=DELTA, seed=seed, **options)
