// The kernels whose items do not depend on each other, written once for every backend. Each header
// defines `item_count(op)`, `run_item(op, first)`, and ITEM_STRIDE: how many items one call takes.
#pragma once

#if defined(PROJECT)
#include "project.h"
#elif defined(PROJECT_BACKWARD)
#include "project_backward.h"
#elif defined(ADAM)
#include "adam_alone.h"
#elif defined(TOTAL_CLAIMS)
#include "total_claims.h"
#elif defined(KEY_BY_DEPTH) || defined(KEY_BY_TILE)
#include "rekey.h"
#elif defined(FIND_TILE_STARTS)
#include "find_tile_starts.h"
#elif defined(FIT_EXPOSURE)
#include "fit_exposure.h"
#elif defined(FINISH_STEP)
#include "finish_step.h"
#elif defined(SURVEY)
#include "survey.h"
#elif defined(RESAMPLE)
#include "resample.h"
#endif
