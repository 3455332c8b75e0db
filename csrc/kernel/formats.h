// The table of storage formats that are not arrays of floats. Those are loader.h's business.
#ifndef FASTATTN_KERNEL_FORMATS_H
#define FASTATTN_KERNEL_FORMATS_H

#include "page_format.h"

static const page_format PAGE_FORMATS[] = {
    [FA_UNCODED] = {0},
};

#endif
