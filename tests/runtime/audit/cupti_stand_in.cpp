// CUPTI does nothing without a driver. This keeps its contract, with the types and numbers of its own headers.
#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>

static CUpti_CallbackFunc subscriber;
static bool enabled[CUPTI_DRIVER_TRACE_CBID_SIZE];

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void*) {
    if (subscriber) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    subscriber = callback;
    *handle = (CUpti_SubscriberHandle)&subscriber;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    if (handle != (CUpti_SubscriberHandle)&subscriber) return CUPTI_ERROR_INVALID_PARAMETER;
    subscriber = nullptr;
    for (bool& each : enabled) each = false;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, uint32_t id) {
    if (handle != (CUpti_SubscriberHandle)&subscriber || domain != CUPTI_CB_DOMAIN_DRIVER_API)
        return CUPTI_ERROR_INVALID_PARAMETER;
    enabled[id] = on;
    return CUPTI_SUCCESS;
}

extern "C" int subscribed() { return subscriber != nullptr; }

extern "C" void report_launch(const char* symbol) {
    const auto id = CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel;
    CUpti_CallbackData data = {};
    data.functionName = "cuLaunchKernel";
    data.symbolName = symbol;
    for (int site = CUPTI_API_ENTER; site <= CUPTI_API_EXIT; site++) {
        data.callbackSite = CUpti_ApiCallbackSite(site);
        if (enabled[id]) subscriber(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
    }
}
