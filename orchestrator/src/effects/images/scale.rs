//! Scales an image down until every provider accepts it. Images are untrusted, so the memory spent
//! on one is bounded.

use std::io::Cursor;

use berth_provider::image::MAX_BYTES;
use image::codecs::jpeg::JpegEncoder;
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use super::{ImageError, MAX_DECODED_BYTES};

/// Models see no more detail than this, and a request may have only a few larger images.
const MAX_SIDE: u32 = 2_000;
/// An opaque image that is larger as a PNG becomes a JPEG, which leaves room for more images.
const MAX_OPAQUE_PNG_BYTES: usize = 1 << 20;
const JPEG_QUALITY: u8 = 85;

pub fn down(data: &[u8]) -> Result<Vec<u8>, ImageError> {
    let format = image::guess_format(data)?;
    let mut reader = ImageReader::with_format(Cursor::new(data), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    if decoder.total_bytes() > MAX_DECODED_BYTES {
        return Err(ImageError::TooManyPixels);
    }
    // Encoding drops the EXIF data, so the pixels themselves must be turned.
    let orientation = decoder.orientation();
    let mut image = shrink(DynamicImage::from_decoder(decoder)?, MAX_SIDE);
    if let Ok(orientation) = orientation {
        image.apply_orientation(orientation);
    }
    let mut image = with_8_bit_channels(image);
    loop {
        let encoded = encode(&image, format)?;
        if encoded.len() <= MAX_BYTES {
            return Ok(encoded);
        }
        let scale = 0.9 * (MAX_BYTES as f64 / encoded.len() as f64).sqrt();
        let side = f64::from(image.width().max(image.height())) * scale;
        image = shrink(image, side as u32);
    }
}

fn shrink(image: DynamicImage, max_side: u32) -> DynamicImage {
    match image.width().max(image.height()) {
        side if side <= max_side => image,
        // This keeps text legible when the size changes little, but needs more memory.
        side if side < 2 * max_side => image.resize(max_side, max_side, FilterType::Triangle),
        _ => image.thumbnail(max_side, max_side),
    }
}

/// The result has an alpha channel only if some pixel is transparent.
fn with_8_bit_channels(image: DynamicImage) -> DynamicImage {
    if !image.color().has_alpha() {
        return image.into_rgb8().into();
    }
    let pixels = image.into_rgba8();
    let is_opaque = pixels.pixels().all(|pixel| pixel[3] == u8::MAX);
    let image = DynamicImage::from(pixels);
    if is_opaque { image.into_rgb8().into() } else { image }
}

fn encode(image: &DynamicImage, original: ImageFormat) -> Result<Vec<u8>, ImageError> {
    let mut encoded = Vec::new();
    if original != ImageFormat::Jpeg {
        image.write_to(Cursor::new(&mut encoded), ImageFormat::Png)?;
        if image.color().has_alpha() || encoded.len() <= MAX_OPAQUE_PNG_BYTES {
            return Ok(encoded);
        }
        encoded.clear();
    }
    image.write_with_encoder(JpegEncoder::new_with_quality(&mut encoded, JPEG_QUALITY))?;
    Ok(encoded)
}

#[cfg(test)]
mod tests {
    use image::{GenericImageView, ImageEncoder, Rgb, RgbImage, RgbaImage};

    use super::*;

    fn file(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
        let mut data = Vec::new();
        image.into().write_to(Cursor::new(&mut data), format).unwrap();
        data
    }

    fn scaled(data: &[u8]) -> (&'static str, DynamicImage) {
        let data = down(data).unwrap();
        (berth_provider::image::check(&data).unwrap(), image::load_from_memory(&data).unwrap())
    }

    fn noise(bytes: usize) -> Vec<u8> {
        let mut noise = vec![0; bytes];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise
    }

    #[test]
    fn a_wide_image_keeps_its_shape_and_colour_in_every_format() {
        for format in [ImageFormat::Png, ImageFormat::Gif, ImageFormat::WebP] {
            let (media_type, image) =
                scaled(&file(RgbImage::from_pixel(9_000, 9, Rgb([255, 0, 0])), format));
            assert_eq!((media_type, image.dimensions()), ("image/png", (2_000, 2)));
            assert_eq!(image.get_pixel(9, 1).0, [255, 0, 0, 255]);
        }
        let thin = file(DynamicImage::new_luma16(1, 9_000), ImageFormat::Png);
        assert_eq!(scaled(&thin).1.dimensions(), (1, 2_000));
    }

    #[test]
    fn a_detailed_image_becomes_a_jpeg_unless_it_is_transparent() {
        let opaque = RgbImage::from_raw(600, 600, noise(600 * 600 * 3)).unwrap();
        let (media_type, image) = scaled(&file(opaque, ImageFormat::Png));
        assert_eq!((media_type, image.dimensions()), ("image/jpeg", (600, 600)));

        let transparent = RgbaImage::from_raw(900, 900, noise(900 * 900 * 4)).unwrap();
        let (media_type, image) = scaled(&file(transparent, ImageFormat::Png));
        assert_eq!((media_type, image.color().has_alpha()), ("image/png", true));
        assert!((600..900).contains(&image.width()), "{}", image.width());
    }

    #[test]
    fn a_photo_is_turned_upright() {
        let left_is_white =
            RgbImage::from_fn(8_100, 16, |x, _| Rgb([255 * u8::from(x < 4_000); 3]));
        let mut data = Vec::new();
        let mut encoder = JpegEncoder::new(&mut data);
        let turn_clockwise = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
        encoder.set_exif_metadata(turn_clockwise.into()).unwrap();
        left_is_white.write_with_encoder(encoder).unwrap();
        let (media_type, image) = scaled(&data);
        assert_eq!((media_type, image.dimensions()), ("image/jpeg", (4, 2_000)));
        assert!(image.get_pixel(0, 0)[0] > 200 && image.get_pixel(0, 1_999)[0] < 50);
    }

    #[test]
    fn a_bomb_or_a_damaged_image_is_refused() {
        let mut bomb = file(RgbaImage::new(1, 1), ImageFormat::Gif);
        bomb[6..10].fill(0xff);
        assert!(matches!(down(&bomb), Err(ImageError::TooManyPixels)));
        let whole = file(RgbImage::new(9_000, 9), ImageFormat::Png);
        assert!(matches!(down(&whole[..60]), Err(ImageError::Damaged)));
    }
}
