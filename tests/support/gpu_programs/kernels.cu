// Kernels whose shape and duration are known. Build: nvcc -O2 -arch=native kernels.cu -lcuda
// Usage: kernels spin [BLOCKS] | long | streams | graph QUEUED | shapes | repeat | awkward
//                | updates | unseen | time-launch GAP_US
#include <cuda.h>
#include <dlfcn.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <string>
#include <thread>

__device__ void wait_for(long long span_ns) {
    long long first, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(first));
    do
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - first < span_ns);
}

__global__ void spin(long long span_ns) { wait_for(span_ns); }
__global__ void large(long long span_ns) { wait_for(span_ns); }
__global__ void small(long long span_ns) { wait_for(span_ns); }
__global__ void empty() {}
__global__ void add_indexes(unsigned *sum) { atomicAdd(sum, blockIdx.x * blockDim.x + threadIdx.x); }

// Keeps about Values registers alive, and holds Words floats of static shared memory.
template <int Values, int Words> __global__ void hungry(volatile float *data) {
    __shared__ volatile float tile[Words];
    float values[Values];
#pragma unroll
    for (int i = 0; i < Values; i++)
        values[i] = data[i];
    tile[threadIdx.x % Words] = values[0];
#pragma unroll
    for (int i = 0; i < Values; i++)
        data[i] = values[Values - 1 - i] + tile[i % Words];
}

static cudaStream_t stream, other_stream;

static void check(int status) {
    if (status != 0) {
        fprintf(stderr, "CUDA failed with status %d\n", status);
        exit(1);
    }
}

static double now_s() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Makes steps for ten minutes, and waits for each.
static void repeat(const std::function<void()> &step) {
    for (double end_s = now_s() + 600; now_s() < end_s;) {
        step();
        check(cudaGetLastError());
        check(cudaStreamSynchronize(stream));
    }
}

static cudaGraphExec_t graph_of(const std::function<void()> &launches) {
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    launches();
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiateWithFlags(&ready, graph, 0));
    return ready;
}

static void launch(cudaGraphExec_t graph, int times) {
    for (int i = 0; i < times; i++)
        check(cudaGraphLaunch(graph, stream));
}

// Prints what the driver says of each shape's occupancy, under the grid that tells the shapes apart.
static void shapes() {
    float *data;
    check(cudaMalloc(&data, 4096));
    int grid = 0;
    for (auto kernel : {hungry<1, 1>, hungry<30, 700>, hungry<64, 1>, hungry<150, 3000>}) {
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 50000));
        CUfunction function;
        check(cudaGetFuncBySymbol(&function, (void *)kernel));
        for (int threads : {32, 96, 200, 256})
            for (int shared_bytes : {0, 9000, 45600}) {
                int blocks;
                check(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, threads, shared_bytes));
                kernel<<<++grid, threads, shared_bytes>>>(data);
                check(cudaGetLastError());
                printf("%d %d\n", grid, blocks);
            }
    }
    check(cudaDeviceSynchronize());
}

// Until the input ends, adds up 0 to 1023 and checks the sum.
static void repeat_sum() {
    unsigned *sum, result;
    check(cudaMalloc(&sum, sizeof *sum));
    puts("ready");
    for (pollfd input = {0, POLLIN, 0}; poll(&input, 1, 10) == 0;) {
        check(cudaMemset(sum, 0, sizeof *sum));
        add_indexes<<<8, 128>>>(sum);
        check(cudaMemcpy(&result, sum, sizeof result, cudaMemcpyDeviceToHost));
        check(result != 1023 * 1024 / 2);
    }
}

// The CPU seconds of the probe's thread, if there is one.
static double probe_cpu_s() {
    timespec spent = {};
    for (auto &task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        if (std::ifstream(task.path() / "comm") >> name && name == "nvtop-py")
            check(clock_gettime(~std::stoi(task.path().filename()) * 8 + 6, &spent));  // Linux's clock of a thread
    }
    return spent.tv_sec + spent.tv_nsec / 1e9;
}

using Launch = decltype(&cuLaunchKernel);

// The driver's own function, past any hook.
static Launch plain_launch() {
    auto plain_dlsym = (decltype(&dlsym))dlsym(dlopen("libc.so.6", RTLD_NOW), "dlsym");
    return (Launch)plain_dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel");
}

static void spin_unseen() {
    CUfunction function;
    check(cudaGetFuncBySymbol(&function, (void *)spin));
    long long span_ns = 50'000'000;
    void *arguments[] = {&span_ns};
    repeat([&, launch = plain_launch()] { check(launch(function, 8, 1, 1, 32, 1, 1, 0, stream, arguments, nullptr)); });
}

// Changes a graph in each way between its replays. Prints how often each grid has run.
static void updates() {
    long long span_ns = 1000;
    void *arguments[] = {&span_ns};
    auto with_grid = [&](unsigned grid) { return cudaKernelNodeParams{(void *)small, grid, 32, 0, arguments}; };
    auto graph_with = [&](unsigned grid, cudaGraphNode_t *node) {
        cudaGraph_t graph;
        auto kernel = with_grid(grid);
        check(cudaGraphCreate(&graph, 0));
        check(cudaGraphAddKernelNode(node, graph, nullptr, 0, &kernel));
        return graph;
    };
    cudaGraphNode_t node, other;
    cudaGraphExec_t ready;
    cudaGraphExecUpdateResultInfo result;
    check(cudaGraphInstantiateWithFlags(&ready, graph_with(1, &node), 0));
    launch(ready, 3);
    auto wider = with_grid(2);
    check(cudaGraphExecKernelNodeSetParams(ready, node, &wider));
    launch(ready, 5);
    check(cudaGraphNodeSetEnabled(ready, node, 0));
    launch(ready, 100);
    check(cudaGraphNodeSetEnabled(ready, node, 1));
    check(cudaGraphExecUpdate(ready, graph_with(3, &other), &result));
    launch(ready, 7);
    cudaGraph_t parent = graph_with(4, &node);
    check(cudaGraphAddChildGraphNode(&other, parent, &node, 1, graph_with(5, &other)));
    check(cudaGraphInstantiateWithFlags(&ready, parent, 0));
    launch(ready, 11);
    check(cudaDeviceSynchronize());
    puts("1 3\n2 5\n3 7\n4 11\n5 11");
}

// Launches by turns through whatever answers dlsym, and straight into the driver. Between two launches it writes to
// memory for `gap_us`, as a real job would. Each line of input is a number of seconds, and is answered with the
// seconds of a launch either way, the CPU seconds of the probe's thread for each, and the launches made each way.
static void time_launches(int gap_us) {
    Launch ways[] = {plain_launch(), (Launch)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel")};
    CUfunction function;
    check(cudaGetFuncBySymbol(&function, (void *)empty));
    static volatile char memory[8 << 20];
    size_t place = 0;
    cudaStream_t stream = gap_us ? nullptr : ::stream;  // PyTorch uses the default stream
    puts("ready");
    for (double for_s; scanf("%lf", &for_s) == 1;) {
        double spent_s[2] = {}, thread_s = -probe_cpu_s();
        long launches = 0;
        for (double end_s = now_s() + for_s; now_s() < end_s; launches += 100)
            for (int way : {0, 1}) {
                for (int i = 0; i < 100; i++) {
                    for (double next_s = now_s() + gap_us / 1e6; gap_us && now_s() < next_s;)
                        for (int line = 0; line < 16; line++)
                            memory[place = (place + 64) % sizeof memory] = 1;
                    double first_s = now_s();
                    check(ways[way](function, 1 + i, 1, 1, 32, 1, 1, 0, stream, nullptr, nullptr));
                    spent_s[way] += now_s() - first_s;
                }
                check(cudaStreamSynchronize(stream));
            }
        thread_s += probe_cpu_s();
        printf("[%g, %g, %g, %ld]\n", spent_s[0] / launches, spent_s[1] / launches, thread_s / launches, launches);
    }
}

// All that could go wrong beside a probe's events. Each kind of launch has its own grid, and prints its count.
static void awkward() {
    std::atomic<bool> is_capturing{true};
    long beside = 0, replays = 0;
    std::thread launcher([&] {
        cudaStream_t own;
        check(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
        for (; is_capturing; beside++, usleep(3000))
            small<<<1, 32, 0, own>>>(1000);
        check(cudaGetLastError());
    });
    for (; replays < 8; replays++) {
        small<<<2, 32>>>(100'000'000);  // it is still being timed during the capture
        small<<<2, 32, 0, stream>>>(1000);
        auto graph = graph_of([] { large<<<3, 32, 0, stream>>>(1000), usleep(250'000); });
        launch(graph, 5);
        check(cudaGraphExecDestroy(graph));
    }
    is_capturing = false;
    launcher.join();
    printf("1 %ld\n2 %ld\n3 %ld\n", beside, 2 * replays, 5 * replays);
    for (int i = 0; i < 20; i++) {
        cudaStream_t brief;
        check(cudaStreamCreate(&brief));
        small<<<4, 32, 0, brief>>>(10'000'000);
        check(cudaStreamDestroy(brief));
        std::thread([] { small<<<5, 32, 0, cudaStreamPerThread>>>(1'000'000); }).join();
    }
    check(cudaDeviceSynchronize());
    small<<<6, 2048>>>(0);
    check(cudaGetLastError() == cudaSuccess);
    for (int i = 0; i < 3; i++) {
        small<<<7, 32>>>(150'000'000);
        check(cudaDeviceReset());
        usleep(120'000);
    }
    for (int i = 0; i < 2; i++) {
        CUcontext context;
        check(cuCtxCreate(&context, nullptr, 0, 0));
        CUfunction function;
        check(cudaGetFuncBySymbol(&function, (void *)empty));
        check(cuLaunchKernel(function, 8, 1, 1, 32, 1, 1, 0, nullptr, nullptr, nullptr));
        check(cuCtxDestroy(context));
        usleep(120'000);
    }
    check(cudaLaunchCooperativeKernel((void *)empty, 9, 32, nullptr));
    if (fork() == 0)
        exit(0);
    int status;
    wait(&status);
    fprintf(stderr, "the child ended with %d\n", status);
    small<<<10, 32>>>(100'000'000);  // it still runs at exit
    check(cudaGetLastError());
    puts("4 20\n5 20\n7 3\n8 2\n9 1\n10 1");
}

int main(int count, char **words) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    check(cudaStreamCreate(&stream));
    check(cudaStreamCreate(&other_stream));
    int number = count > 2 ? atoi(words[2]) : 8;
    std::map<std::string, std::function<void()>> modes = {
        {"spin", [&] { repeat([&] { spin<<<number, 128, 0, stream>>>(50'000'000); }); }},
        {"long", [] {
             spin<<<8, 128, 0, other_stream>>>(1000);  // loading a kernel would wait for the long one
             small<<<4, 64, 0, other_stream>>>(1000);
             spin<<<8, 128, 0, other_stream>>>(120'000'000'000);
             repeat([] { small<<<4, 64, 0, stream>>>(5'000'000); });
         }},
        {"streams", [] {
             repeat([] {
                 small<<<4, 64, 0, other_stream>>>(5'000'000);
                 large<<<16, 64, 0, stream>>>(20'000'000);
             });
         }},
        {"graph", [&] {
             auto graph = graph_of([] {
                 for (int i = 0; i < 25; i++) {
                     large<<<16, 64, 0, stream>>>(90'000);
                     for (int j = 0; j < 3; j++)
                         small<<<4, 64, 0, stream>>>(10'000);
                 }
             });
             repeat([&] { launch(graph, number); });
         }},
        {"shapes", shapes},
        {"repeat", repeat_sum},
        {"awkward", awkward},
        {"updates", updates},
        {"unseen", spin_unseen},
        {"time-launch", [&] { time_launches(number); }},
    };
    auto mode = modes.find(count > 1 ? words[1] : "");
    if (mode == modes.end()) {
        fprintf(stderr, "usage: kernels spin [BLOCKS] | long | streams | graph QUEUED | shapes | awkward\n");
        return 2;
    }
    mode->second();
}
