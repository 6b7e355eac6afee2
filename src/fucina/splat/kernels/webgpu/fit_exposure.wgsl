// Moves the gains of the step's photograph by RMSProp. A thread has a colour.

fn fit_exposure() {
    if (thread >= 3 || op.state[0].overflow != 0) { return; }
    let visit = op.visits[min(u32(op.state[0].steps), op.planned - 1)];
    var gradient = 0.0;
    for (var y = 0u; y < u32(op.step[0].height); y++) { gradient += op.row_sums[3 * y + thread]; }
    let square = 0.9 * op.exposures[visit.view].mean_squares[thread] + 0.1 * gradient * gradient;
    op.exposures[visit.view].mean_squares[thread] = square;
    op.exposures[visit.view].log_gains[thread] -=
        visit.rate * gradient / (sqrt(square * visit.unbias) + 1e-15);
}
