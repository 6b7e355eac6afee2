// Each thread notes its lane, the first thread of its subgroup, and how many threads that has.

fn name_subgroups() {
#if HAS_SUBGROUPS
    let place = vec3u(lane, subgroupMin(thread), select(0, lanes, subgroupAdd(1u) == lanes));
#else
    let place = vec3u(0, thread, 1);
#endif
    for (var i = 0u; i < 3; i++) { op.places[3 * thread + i] = place[i]; }
}
