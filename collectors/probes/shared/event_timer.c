#include "event_timer.h"

#define NOT_READY 600
#define EVENT_WITHOUT_TIMING 2
#define RELAXED_CAPTURE_MODE 2

/* While any thread captures a graph in the default mode, asking about an event ruins that capture, unless the
 * asking thread is in the relaxed mode. Gives the mode to go back to. */
static int set_capture_mode(int mode) {
    driver.exchange_capture_mode(&mode);
    return mode;
}

bool is_capturing(void *stream) {
    int status = 0;
    return driver.stream_is_capturing(stream, &status) != 0 || status != 0;
}

/* A device's primary context keeps its address through a reset, which frees its events. Its id changes. */
static unsigned long long id_of(void *context) {
    unsigned long long id = 0;
    return driver.context_id && driver.context_id(context, &id) == 0 ? id : 0;
}

static bool has_events(const struct timer *timer) {
    return timer->end && id_of(timer->context) == timer->context_id;
}

static bool create_events(struct timer *timer, void *context) {
    if (driver.push_context(context) != 0)
        return false;
    int mode = set_capture_mode(RELAXED_CAPTURE_MODE);
    void *start, *end;
    unsigned flags = timer->without_clock ? EVENT_WITHOUT_TIMING : 0;
    if (driver.create_event(&start, flags) == 0) {
        if (driver.create_event(&end, flags) == 0)
            *timer = (struct timer){context, start, end, id_of(context), timer->without_clock};
        else
            driver.destroy_event(start);
    }
    set_capture_mode(mode);
    driver.pop_context(&context);
    return timer->end != NULL;
}

bool timer_start(struct timer *timer, void *stream) {
    void *context;
    if (is_capturing(stream) || driver.stream_context(stream, &context) != 0)
        return false;
    if (timer->context != context || !has_events(timer)) {
        timer_destroy(timer);
        if (!create_events(timer, context))
            return false;
    }
    return driver.record_event(timer->start, stream) == 0;
}

/* Another thread may have begun to capture this stream meanwhile. Asking about an event that was captured
 * would ruin the graph in any mode. */
bool timer_stop(struct timer *timer, void *stream) {
    return driver.record_event(timer->end, stream) == 0 && !is_capturing(stream);
}

bool timer_has_started(const struct timer *timer) {
    int mode = set_capture_mode(RELAXED_CAPTURE_MODE);
    bool has_started = driver.query_event(timer->start) == 0;
    set_capture_mode(mode);
    return has_started;
}

enum timer_state timer_read(struct timer *timer, uint64_t *time_ns) {
    if (!has_events(timer))
        return TIMER_LOST;
    int mode = set_capture_mode(RELAXED_CAPTURE_MODE);
    float ms = 0;
    int result =
        timer->without_clock ? driver.query_event(timer->end) : driver.time_between(&ms, timer->start, timer->end);
    enum timer_state state = result == 0 ? TIMER_ENDED : TIMER_LOST;
    if (result == NOT_READY)
        state = driver.query_event(timer->start) == 0 ? TIMER_RUNNING : TIMER_QUEUED;
    set_capture_mode(mode);
    *time_ns = ms > 0 ? (uint64_t)((double)ms * 1e6) : 0;
    return state;
}

void timer_destroy(struct timer *timer) {
    if (has_events(timer)) {
        int mode = set_capture_mode(RELAXED_CAPTURE_MODE);
        driver.destroy_event(timer->start);
        driver.destroy_event(timer->end);
        set_capture_mode(mode);
    }
    *timer = (struct timer){.without_clock = timer->without_clock};
}
