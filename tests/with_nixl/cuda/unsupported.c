// What UCX links against, in libcuda and in NVML, and can do without. Arguments are ignored.

#define CUDA_UNSUPPORTED(name) int name() { return 801; } // CUDA_ERROR_NOT_SUPPORTED
#define NVML_UNSUPPORTED(name) int name() { return 3; }   // NVML_ERROR_NOT_SUPPORTED

#ifndef NVML
CUDA_UNSUPPORTED(cuDeviceGetPCIBusId)
CUDA_UNSUPPORTED(cuMemAllocManaged)
CUDA_UNSUPPORTED(cuMemPoolDestroy)
CUDA_UNSUPPORTED(cuMemPoolExportPointer)
CUDA_UNSUPPORTED(cuMemPoolExportToShareableHandle)
CUDA_UNSUPPORTED(cuMemPoolImportFromShareableHandle)
CUDA_UNSUPPORTED(cuMemPoolImportPointer)
CUDA_UNSUPPORTED(cuMemPoolSetAccess)
CUDA_UNSUPPORTED(cuMemRangeGetAttribute)
#else
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
const char *nvmlErrorString() { return "not in the stand-in driver"; }
NVML_UNSUPPORTED(nvmlDeviceGetCount_v2)
NVML_UNSUPPORTED(nvmlDeviceGetFieldValues)
NVML_UNSUPPORTED(nvmlDeviceGetGpuFabricInfo)
NVML_UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
NVML_UNSUPPORTED(nvmlDeviceGetHandleByIndex_v2)
NVML_UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
NVML_UNSUPPORTED(nvmlDeviceGetPciInfo_v3)
#endif
