"""Every experiment, in order."""

from secure_fed.threat_models import (
    classes,
    inversion,
    isolation,
    marking,
    masking,
    membership,
    opener,
    repeated_sums,
    reuse,
    shared_noise,
)

WITHOUT_A_NETWORK = (repeated_sums.staged_dropout,)

EXPERIMENTS = (
    inversion.gradient_inversion,
    classes.class_mix,
    membership.from_sums,
    membership.from_the_final_model,
    isolation.group_sums,
    masking.lies,
    reuse.secrets_used_twice,
    marking.within_a_sum_of_all,
    opener.on_ckks,
    inversion.trap_model,
    isolation.staged_dropout,
    isolation.collusion,
    isolation.poisoning,
    membership.canaries,
    shared_noise.canaries_under_shared_noise,
)
