// Generated from the rule scale. Do not edit.
namespace fusedopt {

struct Stage0 : StageDefaults {
  static constexpr unsigned kReads = 0b10;  // grad
  static constexpr unsigned kWrites = 0b1;  // param
  static constexpr int kSlots = 2;
  static constexpr int kSums = 1;
  static constexpr int kTerms = 1;

  struct Coefficients {
    float factor_;
  };

  static FUSEDOPT_INLINE void per_tensor(const Scalars& tensor, Coefficients& k) {
    const double factor_ = tensor.option(4);
    k.factor_ = float(factor_);
  }

  static FUSEDOPT_INLINE void elementwise(const Coefficients& k, Floats* x, const Floats*, Floats* terms) {
    const Floats grad_ = x[1];
    const Floats scaled_grad_ = grad_ * float(1.0);
    const Floats new_param_ = scaled_grad_ * k.factor_;
    x[0] = new_param_;
    terms[0] = scaled_grad_ - scaled_grad_;
  }
};

FUSEDOPT_STAGE_KERNELS(Stage0, fusedopt_scale_per_tensor_0, fusedopt_scale_elementwise_0)

}  // namespace fusedopt
