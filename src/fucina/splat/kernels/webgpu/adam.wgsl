// Adam on the stored gradients of one tensor: the rows from `first_row` to `end_row`.
#include "moments.wgsl"

fn adam() {
    if (op.state[0].overflow != 0 || !has_splat()) { return; }
    let step = op.step[0];
    var gain = 0.0;
    if (op.end_row > SH) {
        var sum_of_squares = 0.0;
        for (var row = u32(SH); row < PARAMETER_ROWS; row++) {
            let gradient = op.gradients[parameter_at(row)];
            sum_of_squares += gradient * gradient;
        }
        gain = adam_sh_gain(step, sum_of_squares);
    }
    for (var row = op.first_row; row < op.end_row; row++) {
        let gradient = op.gradients[parameter_at(row)];
        let value = parameter(row);
        let first = moment(row);
        if (row < SH) {
            gain = adam_gain(step, row, moment(SECOND_MOMENTS + row), gradient * gradient);
        }
        adam_move(step, row, value, first, gradient, gain);
    }
}
