// Chooses tokens. A workgroup has a row of logits.
//
// Every filter comes down to a threshold on the score. A first pass over the row finds a bound that
// no kept token is under. In a second, each thread lists those of its own run of tokens that reach
// the bound: usually few. Thresholds are then searched in the lists, two bits at a time.
#include "common.wgsl"
#include "reduce.wgsl"

const NOT_FINITE = -1;
const RUN = (VOCABULARY + 8 * THREADS - 1) / (8 * THREADS) * 8;

var<private> settings: Sampling;
var<private> best: f32; // The row's greatest score.
var<private> listed: u32; // The length of this thread's list.

// What each thread found in a pass: its greatest score, its first token with that, and its mass.
var<workgroup> bests: array<f32, THREADS>;
var<workgroup> firsts: array<u32, THREADS>;
var<workgroup> masses: array<f32, THREADS>;
var<workgroup> top_k_bound: atomic<u32>;

fn is_finite(value: f32) -> bool { return are_finite(vec4f(value)).x; }

fn is_adjusted() -> bool { return settings.masked != 0 || settings.adjustment_count > 0; }

fn has_top_k() -> bool { return 0 < settings.top_k && settings.top_k < VOCABULARY; }

fn is_allowed(token: u32) -> bool {
    let word = block.x * ceil_div(VOCABULARY, 32) + token / 32;
    return settings.masked == 0 || ((op.masks[word] >> (token % 32)) & 1) == 1;
}

// Writes the row's scores after its mask and adjustments. A forbidden token gets `LOWEST`.
// Returns whether this thread's logits were finite.
fn adjust() -> bool {
    let start = block.x * VOCABULARY;
    var finite = true;
    for (var token = thread; token < VOCABULARY; token += THREADS) {
        let logit = op.logits[start + token];
        finite &= is_finite(logit);
        op.adjusted[start + token] = select(LOWEST, logit, is_allowed(token));
    }
    storageBarrier(); // An adjusted token may be any thread's.
    for (var i = i32(thread); i < settings.adjustment_count; i += THREADS) {
        let change = op.adjustments[settings.first_adjustment + i];
        let logit = op.logits[start + u32(change.token)];
        let score = select(logit * change.penalty, logit / change.penalty, logit > 0) + change.bias;
        if (is_allowed(u32(change.token))) {
            let forbidden = bits_of(vec4f(score)).x == 0xff800000; // Minus infinity.
            op.adjusted[start + u32(change.token)] = select(score, LOWEST, forbidden);
        }
    }
    storageBarrier(); // The scores are whole.
    return finite;
}

// Returns the scores of eight tokens, `stride` apart, so that their loads overlap.
fn load_scores(first: u32, stride: u32) -> array<f32, 8> {
    var scores: array<f32, 8>;
    #unroll
    for (var i = 0u; i < 8; i++) {
        let token = first + i * stride;
        let at = block.x * VOCABULARY + min(token, VOCABULARY - 1);
        if (is_adjusted()) { scores[i] = op.adjusted[at]; } else { scores[i] = op.logits[at]; }
    }
    #unroll
    for (var i = 0u; i < 8; i++) {
        scores[i] = select(LOWEST, scores[i], first + i * stride < VOCABULARY);
    }
    return scores;
}

// Fills `bests` and `firsts`, and returns whether this thread's scores were finite. Likely tokens
// tend to be neighbours, so here a thread has every THREADS-th.
fn find_bests() -> bool {
    var own = LOWEST;
    var first = 0u;
    var finite = true;
    for (var token = thread; token < VOCABULARY; token += 8 * THREADS) {
        let scores = load_scores(token, THREADS);
        #unroll
        for (var i = 0u; i < 8; i++) {
            finite &= is_finite(scores[i]);
            first = select(first, token + i * THREADS, scores[i] > own);
            own = max(own, scores[i]);
        }
    }
    bests[thread] = own;
    firsts[thread] = first;
    return finite;
}

// Sets `best`, and returns the first token that has it. If k threads each have a token that
// reaches a bound, the k best tokens reach it too: that goes to `top_k_bound`.
fn compare_bests() -> u32 {
    let own = bests[thread];
    var first = 0u;
    var as_good = 0;
    best = LOWEST;
    for (var other = 0u; other < THREADS; other++) {
        let score = bests[other];
        if (score > best || (score == best && firsts[other] < first)) {
            best = score;
            first = firsts[other];
        }
        as_good += i32(score >= own);
    }
    if (as_good >= settings.top_k) { atomicMax(&top_k_bound, sort_key(own)); }
    workgroupBarrier(); // The bound is final.
    return first;
}

// A token's probability over that of the best.
fn mass_of(score: f32) -> f32 {
    let negligible = best - 100 * settings.temperature;
    let mass = exp((max(score, negligible) - best) / settings.temperature);
    return select(select(0, mass, score > negligible), 1, score == best);
}

// Returns a score that every kept token reaches.
fn lower_bound() -> f32 {
    if (has_top_k()) { return from_sort_key(atomicLoad(&top_k_bound)); }
    if (settings.top_p >= 1) { return LOWEST; }
    // All tokens under this, together, are less than top-p leaves out.
    return best + settings.temperature * (log((1 - settings.top_p) / VOCABULARY) - 1);
}

// The lists are interleaved, so that neighbouring threads read neighbouring entries.
fn entry_at(index: u32) -> u32 { return (block.x * RUN + index) * THREADS + thread; }

// Lists this thread's tokens that reach the bound, in order, and returns the mass of the others.
fn list_tokens(bound: f32) -> f32 {
    var others = 0f;
    for (var first = thread * RUN; first < min((thread + 1) * RUN, VOCABULARY); first += 8) {
        let scores = load_scores(first, 1);
        #unroll
        for (var i = 0u; i < 8; i++) {
            if (scores[i] >= bound && scores[i] > LOWEST) {
                op.listed_tokens[entry_at(listed)] = i32(first + i);
                op.listed_scores[entry_at(listed)] = scores[i];
                listed++;
            } else if (!has_top_k()) {
                others += mass_of(scores[i]);
            }
        }
    }
    return others;
}

// Returns the number, or the mass, of the listed tokens that reach each of four sort keys.
fn measure_from(keys: vec4u, by_mass: bool) -> vec4f {
    var sums = vec4f();
    for (var i = 0u; i < listed; i++) {
        let score = op.listed_scores[entry_at(i)];
        let amount = select(1, mass_of(score), by_mass);
        sums += select(vec4f(), vec4f(amount), vec4u(sort_key(score)) >= keys);
    }
    return workgroup_sum(sums);
}

// Returns the highest sort key from which the tokens make up `wanted`, or else zero.
fn highest_key(wanted: f32, by_mass: bool) -> u32 {
    var key = 0u;
    for (var shift = 30; shift >= 0; shift -= 2) {
        let candidates = key + (vec4u(0, 1, 2, 3) << vec4u(u32(shift)));
        let enough = measure_from(candidates, by_mass).yzw >= vec3f(wanted);
        key += dot(vec3u(enough), vec3u(1)) << u32(shift);
    }
    return key;
}

fn kept_mass(score: f32, least_key: u32) -> f32 {
    let mass = mass_of(score);
    return select(0, mass, sort_key(score) >= least_key && mass >= settings.min_p);
}

// Draws the first token at which the running mass passes its share of the whole. If rounding lets
// none pass, that is the last with any mass.
fn draw(least_key: u32) {
    var own = 0f;
    for (var i = 0u; i < listed; i++) {
        own += kept_mass(op.listed_scores[entry_at(i)], least_key);
    }
    masses[thread] = own;
    let goal = settings.uniform * workgroup_sum(vec4f(own)).x; // Its barriers make `masses` whole.

    var holder = 0u;
    var left = goal;
    var running = 0f;
    for (var other = 0u; other < THREADS && running <= goal; other++) {
        if (masses[other] > 0) {
            holder = other;
            left = goal - running;
        }
        running += masses[other];
    }
    if (thread != holder) { return; }
    running = 0;
    for (var i = 0u; i < listed && running <= left; i++) {
        let mass = kept_mass(op.listed_scores[entry_at(i)], least_key);
        if (mass > 0) { op.tokens[block.x] = op.listed_tokens[entry_at(i)]; }
        running += mass;
    }
}

fn sample() {
    if (block.x >= u32(op.count[0])) { return; }
    settings = op.settings[block.x];
    if (thread == 0) { atomicStore(&top_k_bound, sort_key(LOWEST)); }
    var finite = true;
    if (is_adjusted()) { finite = adjust(); }
    finite &= find_bests();
    let failures = workgroup_sum(vec4f(f32(!finite))).x; // Its barriers make `bests` whole.
    let first = compare_bests();
    let failed = failures > 0 || best == LOWEST;
    if (failed || settings.temperature == 0) {
        if (thread == 0) { op.tokens[block.x] = select(i32(first), NOT_FINITE, failed); }
        return;
    }

    let unlisted = list_tokens(lower_bound());
    var least_key = 0u;
    if (has_top_k()) { least_key = highest_key(f32(settings.top_k), false); }
    if (settings.top_p < 1) {
        let total = measure_from(vec4u(least_key), true).x + workgroup_sum(vec4f(unlisted)).x;
        // The best token has a mass of 1, and is always kept.
        least_key = max(least_key, highest_key(max(settings.top_p * total, 1), true));
    }
    draw(least_key);
}
