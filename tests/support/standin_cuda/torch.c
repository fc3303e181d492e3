/* A libtorch_cpu.so whose profiler starts as PyTorch's does. */
#include <stdbool.h>

int cuptiActivityRegisterTimestampCallback(void *clock);
void standin_start_tool(bool with_copies);

int start_profiler(void) {
    int result = cuptiActivityRegisterTimestampCallback(start_profiler);
    standin_start_tool(true);
    return result;
}
