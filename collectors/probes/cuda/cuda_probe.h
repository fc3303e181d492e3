/* The probe's start. */
#pragma once

/* The hooks call this once the job has initialized CUDA, and may do so again. */
void start_counting(void);
