// A cube core: GM to L1 to L0, Mmad, and L0C to GM. Each struct's fields are in its constructor's order.
#pragma once
#include "model/tensors.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16, DEQF16, QS322BF16_PRE, VDEQF16, VQS322BF16_PRE };

namespace AscendC {

struct Nd2NzParams {
    uint16_t ndNum, nValue, dValue, srcNdMatrixStride, srcDValue, dstNzC0Stride, dstNzNStride,
        dstNzMatrixStride;
};

struct DataCopyParams {
    uint16_t blockCount, blockLen, srcGap, dstGap;
};

struct LoadData2DParams {
    uint16_t startIndex;
    uint8_t repeatTimes;
    uint16_t srcStride;
    uint8_t sid;
    uint16_t dstGap;
    bool ifTranspose;
    uint8_t addrMode;
};

struct LoadData2DParamsV2 {
    uint32_t mStartPosition, kStartPosition;
    uint16_t mStep, kStep;
    int32_t srcStride;
    uint16_t dstStride;
    bool ifTranspose;
    uint8_t sid;
};

struct LoadData2dTransposeParams {
    uint16_t startIndex;
    uint8_t repeatTimes;
    uint16_t srcStride, dstGap, dstFracGap;
};

// With its default filter, of one element, image-to-column is a plain move of a matrix.
struct ImageToColumn {
    uint16_t l1H = 0, l1W = 0, channelSize = 0, kExtension = 0, mExtension = 0, kStartPt = 0, mStartPt = 0;
    bool enTranspose = false;
};
template <typename T>
struct LoadData3DParamsV2 : ImageToColumn {};

struct MmadParams {
    uint16_t m = 0, n = 0, k = 0;
    uint8_t unitFlag = 0;
    bool cmatrixSource = false, cmatrixInitVal = true, kDirectionAlign = false, disableGemv = false;
};

struct FixpipeParamsV220 {
    uint16_t nSize, mSize, srcStride;
    uint32_t dstStride;
    bool reluEn;
    QuantMode_t quantPre;
    int64_t deqScalar;
    uint16_t ndNum, srcNdStride, dstNdStride;
    uint8_t unitFlag;
};

enum class CO2Layout { ROW_MAJOR };
struct FixpipeConfig {
    CO2Layout format;
    bool isToUB;
};
constexpr FixpipeConfig CFG_ROW_MAJOR = {CO2Layout::ROW_MAJOR, false};

struct FixpipeRows {
    uint16_t nSize = 0, mSize = 0, srcStride = 0;
    uint32_t dstStride = 0;
    QuantMode_t quantPre = NoQuant;
    uint8_t unitFlag = 0;
    struct {
        uint16_t ndNum = 1, srcNdStride = 0;
        uint32_t dstNdStride = 0;
    } params;
    uint64_t deqScalar = 0;
    uint8_t dualDstCtl = 0;
    bool subBlockId = false;
};
#if __NPU_ARCH__ == 3510
template <CO2Layout>
struct FixpipeParamsArch3510 : FixpipeRows {};
#endif

void DataCopy(const model::Local& dst, const model::Global& src, const Nd2NzParams&);
void DataCopy(const model::Local& dst, const model::Local& src, const DataCopyParams&);
void DataCopy(const model::Local& dst, const model::Global& src, const DataCopyParams&);
void LoadDataWithTranspose(const model::Local& dst, const model::Local& src, const LoadData2dTransposeParams&);
void LoadData(const model::Local& dst, const model::Local& src, const LoadData2DParams&);
void LoadData(const model::Local& dst, const model::Local& src, const LoadData2DParamsV2&);
void LoadData(const model::Local& dst, const model::Local& src, const ImageToColumn&);
void Mmad(const model::Local& c, const model::Local& a, const model::Local& b, const MmadParams&);
void Mmad(const model::Local& c, const model::Local& a, const model::Local& b, const model::Local& bias,
          const MmadParams&);
void SetHF32Mode(bool is_on);
void SetHF32TransMode(bool ties_away);
void FixpipeToRows(const model::Place& dst, const model::Local& src, const model::Place& scales, const FixpipeParamsV220&);
void FixpipeToRows(const model::Place& dst, const model::Local& src, const model::Place& scales, const FixpipeRows&);

template <typename T, typename U, const FixpipeConfig& config, typename Params>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const Params& params)
{
    FixpipeToRows(dst, src, {}, params);
}

template <typename T, typename U, const FixpipeConfig& config, typename Params>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const LocalTensor<uint64_t>& scales, const Params& params)
{
    FixpipeToRows(dst, src, scales, params);
}

template <typename T, typename U, const FixpipeConfig& config>
void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeRows& params)
{
    static_assert(config.isToUB);
    FixpipeToRows(dst, src, {}, params);
}

template <typename T, typename U, const FixpipeConfig& config>
void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src, const LocalTensor<uint64_t>& scales, const FixpipeRows& params)
{
    static_assert(config.isToUB);
    FixpipeToRows(dst, src, scales, params);
}

}  // namespace AscendC
