/* A graph that runs untraced still writes its end times over those of its last traced launch, until they are
 * read. This tells when tracing can pause without that harming a record that counts. */
#pragma once

#include "cuda_cupti.h"

/* Each round of reading forgets the last, and then notes every unfinished record in launch order. */
void overwrites_forget(void);
void overwrites_note(const struct kernel_record *record, uint32_t weight);

bool pause_would_overwrite(void);
