"""Every experiment, in order."""

from secure_fed.threat_models import (
    classes,
    dropouts,
    groups,
    held_out,
    inversion,
    isolation,
    lone_patients,
    marking,
    masking,
    membership,
    opener,
    repeated_sums,
    retries,
    reuse,
    rounding,
    shared_noise,
    small_groups,
)

WITHOUT_A_NETWORK = (
    repeated_sums.staged_dropout,
    small_groups.rows_from_sums,
    small_groups.rows_from_the_model,
    small_groups.one_sites_category,
    lone_patients.values_from_table_1,
    lone_patients.times_from_curves,
)

EXPERIMENTS = (
    inversion.gradient_inversion,
    classes.class_mix,
    membership.from_sums,
    membership.from_the_final_model,
    groups.group_sums,
    groups.groups_of_two,
    rounding.agreement_grid,
    rounding.public_dither,
    held_out.small_cells,
    masking.lies,
    reuse.secrets_used_twice,
    retries.recomputed_retry,
    marking.within_a_sum_of_all,
    opener.on_ckks,
    inversion.trap_model,
    dropouts.ordinary_dropout,
    dropouts.staged_dropout,
    isolation.collusion,
    isolation.poisoning,
    membership.canaries,
    shared_noise.canaries_under_shared_noise,
)
