// Element types, tensors, and the scalar unit's access to them.
#pragma once
#include <stdint.h>

namespace model {

// An element type. A float's `fraction_bits` are its stored ones; an integer has none.
struct Type {
    int bytes;
    int fraction_bits;
    bool is_signed;
};

// For the floats of one and two bytes.
uint16_t Encode(double value, Type type);
float Decode(uint16_t bits, Type type);

}  // namespace model

struct half {
    half(float value = 0) : bits(model::Encode(value, {2, 10, true})) {}
    operator float() const { return model::Decode(bits, {2, 10, true}); }
    uint16_t bits;
};

// A device's scalar unit cannot convert it: there are functions for that.
struct bfloat16_t {
    bfloat16_t(decltype(nullptr) = 0) {}  // a literal 0, and no other number
    uint16_t bits = 0;
};

template <int fraction_bits>
struct Float8 {
    Float8(decltype(nullptr) = 0) {}
    uint8_t bits = 0;
};
using fp8_e4m3fn_t = Float8<3>;
using fp8_e5m2_t = Float8<2>;

namespace AscendC {

enum class TPosition { VECCALC, A1, A2, B2, CO1, C2, GM };
enum class CacheMode { CACHE_MODE_DISABLE };
enum class CacheLine { ENTIRE_DATA_CACHE };
enum class DcciDst { CACHELINE_OUT };

bfloat16_t ToBfloat16(float value);
float ToFloat(bfloat16_t value);
template <int fraction_bits>
float ToFloat(Float8<fraction_bits> value)
{
    return model::Decode(value.bits, {1, fraction_bits, true});
}

}  // namespace AscendC

namespace model {

template <typename T>
constexpr Type type_of{sizeof(T), 0, T(-1) < T(0)};
template <int fraction_bits>
constexpr Type type_of<Float8<fraction_bits>>{1, fraction_bits, true};
template <>
inline constexpr Type type_of<half>{2, 10, true};
template <>
inline constexpr Type type_of<bfloat16_t>{2, 7, true};
template <>
inline constexpr Type type_of<float>{4, 23, true};

// A position in a tensor. Every access is checked against the bounds that the tensor was declared with.
struct Place {
    uint8_t* Bytes(int64_t offset, int64_t count) const;
    uint8_t* Element(int64_t index) const { return Bytes(index * type.bytes, type.bytes); }
    double Get(int64_t index) const;
    void Set(int64_t index, double value) const;  // a float is rounded to the nearest; an integer wraps

    AscendC::TPosition position;
    Type type;
    uint8_t* memory;
    int64_t address, begin, end;  // bytes into `memory`
};

struct Local : Place {};
struct Global : Place {};

Place Allocate(AscendC::TPosition position, Type type, uint32_t address, uint32_t count);
void LoadScalar(const Place& place, void* value);
void StoreScalar(const Place& place, const void* value);
void FlushScalarCache();
void SetAtomic(int kind, Type type);

template <typename Self, typename T, typename Base>
struct Tensor : Base {
    Self operator[](int64_t offset) const
    {
        Self moved = static_cast<const Self&>(*this);
        moved.address += offset * int64_t{sizeof(T)};
        return moved;
    }
    T GetValue(int64_t index) const
    {
        T value;
        LoadScalar((*this)[index], &value);
        return value;
    }
    void SetValue(int64_t index, T value) const { StoreScalar((*this)[index], &value); }
    T* GetPhyAddr() const { return reinterpret_cast<T*>(this->memory + this->address); }
};

}  // namespace model

namespace AscendC {

template <typename T>
struct LocalTensor : model::Tensor<LocalTensor<T>, T, model::Local> {
    LocalTensor(TPosition position, uint32_t address, uint32_t count)
        : LocalTensor(model::Allocate(position, model::type_of<T>, address, count))
    {
    }
    explicit LocalTensor(const model::Place& place)
    {
        static_cast<model::Place&>(*this) = place;
        this->type = model::type_of<T>;
    }
    template <typename U>
    LocalTensor<U> ReinterpretCast() const
    {
        return LocalTensor<U>(*this);
    }
};

template <typename T>
struct GlobalTensor : model::Tensor<GlobalTensor<T>, T, model::Global> {
    void SetGlobalBuffer(T* start, int64_t count)
    {
        model::Place& place = *this;
        place = {TPosition::GM, model::type_of<T>, (uint8_t*)start, 0, 0, count * int64_t{sizeof(T)}};
    }
    void SetL2CacheHint(CacheMode) {}
};

template <typename T>
void SetAtomicAdd() { model::SetAtomic(1, model::type_of<T>); }
template <typename T>
void SetAtomicMax() { model::SetAtomic(2, model::type_of<T>); }
template <typename T>
void SetAtomicMin() { model::SetAtomic(3, model::type_of<T>); }
inline void SetAtomicNone() { model::SetAtomic(0, model::type_of<float>); }

template <typename T, CacheLine, DcciDst>
void DataCacheCleanAndInvalid(const GlobalTensor<T>&)
{
    model::FlushScalarCache();
}

}  // namespace AscendC
