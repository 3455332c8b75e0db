// Masks and biases that are described, not stored pair by pair.
#ifndef FASTATTN_STRUCTURE_H
#define FASTATTN_STRUCTURE_H

#include "types.h"

typedef struct fa_structure fa_structure;

#endif
